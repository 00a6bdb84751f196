"""All the processes of a cluster run one version, so no message needs to be understood by another."""

VERSION = "0.3.0"
LAUNCHER_VERSION_VARIABLE = "PADDOCK_LAUNCHER_VERSION"  # set for each child

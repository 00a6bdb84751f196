"""Several hosts: the launcher's side (roster, gate, remote) and the joining side (agent, uplink)."""

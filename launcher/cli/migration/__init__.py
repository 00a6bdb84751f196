"""One report on all the settings of a vLLM or FastDeploy command line or config file."""

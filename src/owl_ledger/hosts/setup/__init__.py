"""Install, uninstall and diagnose each host's integration."""

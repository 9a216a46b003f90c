"""Studies, figures and the `oce` command."""

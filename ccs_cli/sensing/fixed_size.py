from ccs_cli.sensing.rounding import round_nearest as round_nearest

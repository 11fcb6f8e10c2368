from ccs_cli.operators.mixing import LUMA_STEEPNESS, band_shares
from ccs_cli.sensing.fixed import global_sensor as GlobalSensor

__all__ = ["LUMA_STEEPNESS", "GlobalSensor", "band_shares"]

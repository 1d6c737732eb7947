"""Write netCDF files for tests."""

import netCDF4
import numpy as np


def write_nc(path, variables):
    """Each variable is its dimensions, its stored values and its attributes."""
    path.parent.mkdir(exist_ok=True)
    with netCDF4.Dataset(path, "w") as file:
        for name, (dimensions, values, attributes) in variables.items():
            values, attributes = np.asarray(values), dict(attributes)
            for dimension, size in zip(dimensions.split(), values.shape, strict=True):
                if dimension not in file.dimensions:
                    file.createDimension(dimension, size)
            fill = attributes.pop("_FillValue", None)
            variable = file.createVariable(name, values.dtype, dimensions.split(), fill_value=fill)
            variable.set_auto_maskandscale(False)
            variable.setncatts(attributes)
            variable[...] = values
    return path

"""Everything that runs on MXNet. NDArrays do not leave this package."""

# SHIM: use envs.releases_gil
class _Check(type):
    def __instancecheck__(cls, envs: object) -> bool:
        return getattr(envs, "releases_gil", False)


class NativeEnvs(metaclass=_Check):
    pass

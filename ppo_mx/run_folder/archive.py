from ppo_mx.run_folder.checkpoints import FORMAT, DamagedFile, check_format, stated_checksum  # SHIM  # noqa
from ppo_mx.run_folder.checkpoints import read_archive as read, write_archive as write  # SHIM  # noqa

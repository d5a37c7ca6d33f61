# SHIM: this package goes once COMMANDS in cli/program.py names the flat modules.

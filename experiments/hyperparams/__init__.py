"""The shipped presets. Each module holds values only, and defines `config`."""

"""The built-in transforms, one file each. Any of them can be chained to a method; config keys turn them on."""

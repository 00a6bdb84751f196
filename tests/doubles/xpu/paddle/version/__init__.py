# fmt: off
full_version = '3.3.0'
xpu_xre_version = 'double'

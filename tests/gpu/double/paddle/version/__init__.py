# What discovery reads of a build, in the form that Paddle writes it.
# fmt: off
full_version = '3.3.1'
cuda_version = '13.0'
xpu_xre_version = 'False'
compiled_cuda_archs = [80, 86, 89, 90, 100, 120]

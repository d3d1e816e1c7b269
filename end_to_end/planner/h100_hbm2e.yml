# The H100 on which torchtitan's published benchmarks ran. Use it with compile_topology=h100-N.
name: H100 HBM2e 500 W
memory_bytes: 96e9
memory_bytes_per_second: 2.4e12
# It is limited to 500 W, where the usual one has 700 W. Its clock under that limit is not published, so this is fitted
# to those benchmarks, and also holds whatever torchtitan's kernels lose.
peak_flops: 650e12

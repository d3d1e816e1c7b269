# The H100 on which torchtitan's published benchmarks ran. Use it with compile_topology=h100-N.
name: H100 HBM2e 500 W
memory_bytes: 96e9
memory_bytes_per_second: 2.4e12
# It is limited to 500 W, where the usual one has 700 W. This is 989e12 x (500/700)^(1/3), which assumes that power
# grows with the cube of the clock.
peak_flops: 650e12

add_executable(ppc-executor-benchmark measure_ppc.cc)
target_link_libraries(ppc-executor-benchmark PRIVATE ppc::executor ppc::compiler CLI11::CLI11)
ppc_warnings(ppc-executor-benchmark)

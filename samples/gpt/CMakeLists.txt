add_executable(ppc-gpt layers.cc train.cc)
target_link_libraries(ppc-gpt PRIVATE ppc::executor CLI11::CLI11)
# The time goes to LibTorch's kernels, so optimizing this code would only slow the build.
target_compile_options(ppc-gpt PRIVATE -O0)
ppc_warnings(ppc-gpt)

add_custom_target(ppc_demo)
add_dependencies(ppc_demo ppc ppc-gpt)

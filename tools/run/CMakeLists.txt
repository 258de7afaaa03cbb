add_executable(ppc-run collective_check.cc main.cc pattern.cc rehearsal.cc stand_in.cc value_picker.cc)
target_link_libraries(ppc-run PRIVATE ppc::executor ppc_tools_common)
# The time goes to LibTorch's kernels, so optimizing this code would only slow the build.
target_compile_options(ppc-run PRIVATE -O0)
ppc_warnings(ppc-run)
install(TARGETS ppc-run)

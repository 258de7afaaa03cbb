find_package(doctest REQUIRED)

# An object library, since it installs its allocator before main.
add_library(ppc_nccl_double OBJECT
  double/device.cc double/kernels.cc double/links.cc double/nccl_double.cc double/tensor_watch.cc)
target_include_directories(ppc_nccl_double PUBLIC . ${PROJECT_SOURCE_DIR}/executor/src)
target_link_libraries(ppc_nccl_double PUBLIC ppc::executor)
target_compile_options(ppc_nccl_double PRIVATE -O1)
ppc_warnings(ppc_nccl_double)

add_executable(nccl_test double_test.cc failure_test.cc main.cc ranks.cc transport_test.cc)
if(TARGET ppc_nccl)
  target_sources(nccl_test PRIVATE real_library_test.cc)
endif()
target_link_libraries(nccl_test PRIVATE ppc_nccl_double doctest::doctest)
target_compile_options(nccl_test PRIVATE -O0)
target_precompile_headers(nccl_test PRIVATE ranks.h)
set_source_files_properties(main.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
ppc_warnings(nccl_test)

add_test(NAME nccl COMMAND nccl_test)
set_tests_properties(nccl PROPERTIES TIMEOUT 300 LABELS double)

# What `tools/dev sanitize` and `tools/dev test-gpu` build.
add_custom_target(ppc_transport_tests)
add_dependencies(ppc_transport_tests nccl_test split_backward_test)

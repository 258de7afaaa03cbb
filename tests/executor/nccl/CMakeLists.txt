find_package(doctest REQUIRED)

# An object library, since it installs its allocator before main.
add_library(ppc_nccl_double OBJECT
  double/device.cc double/kernels.cc double/links.cc double/nccl_double.cc double/tensor_watch.cc)
target_include_directories(ppc_nccl_double PUBLIC ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/executor/src)
target_link_libraries(ppc_nccl_double PUBLIC ppc::executor)
target_compile_options(ppc_nccl_double PRIVATE -O1)
ppc_warnings(ppc_nccl_double)

add_executable(nccl_test
  device_test.cc double_test.cc failure_test.cc main.cc thread_ranks.cc transport_test.cc)
if(TARGET ppc_nccl)
  target_sources(nccl_test PRIVATE real_library_test.cc)
endif()
target_link_libraries(nccl_test PRIVATE ppc_nccl_double doctest::doctest)
target_compile_options(nccl_test PRIVATE -O0)
target_precompile_headers(nccl_test PRIVATE thread_ranks.h)
set_source_files_properties(main.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
ppc_warnings(nccl_test)

add_test(NAME nccl COMMAND nccl_test)
set_tests_properties(nccl PROPERTIES TIMEOUT 300 LABELS double)

# The executor's behavioural suite, which tests/executor runs on Gloo.
add_executable(executor_double_test streams_test.cc suite_on_double.cc)
target_link_libraries(executor_double_test PRIVATE ppc_executor_suite ppc_nccl_double)
add_executable(executor_gpu_test suite_on_gpu.cc)
target_link_libraries(executor_gpu_test PRIVATE ppc_executor_suite)
foreach(target executor_double_test executor_gpu_test)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  ppc_warnings(${target})
endforeach()

foreach(part training defaults data sizes gradients random collectives sharding refusal failure streams)
  add_test(NAME double_${part} COMMAND executor_double_test --source-file=*/${part}_test.cc)
  set_tests_properties(double_${part} PROPERTIES TIMEOUT 900 LABELS double)
endforeach()
foreach(part training defaults data sizes gradients random collectives sharding refusal failure)
  add_test(NAME gpu_${part} COMMAND executor_gpu_test --source-file=*/${part}_test.cc)
  set_tests_properties(gpu_${part} PROPERTIES TIMEOUT 1800 LABELS gpu SKIP_RETURN_CODE 77)
endforeach()

# What `tools/dev sanitize` and `tools/dev test-gpu --all` build.
add_custom_target(ppc_transport_tests)
add_dependencies(ppc_transport_tests executor_double_test executor_gpu_test nccl_test split_backward_test)

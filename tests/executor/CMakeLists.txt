# The behavioural suite. A binary that links it defines RunRanks, and so picks the transport.
add_library(ppc_executor_suite OBJECT
  collectives_test.cc
  data_test.cc
  defaults_test.cc
  failure_test.cc
  gradients_test.cc
  random_test.cc
  ranks.cc
  refusal_test.cc
  sharding_test.cc
  sizes_test.cc
  small_model.cc
  training_test.cc
  trial.cc
)
target_include_directories(ppc_executor_suite PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}
                           PRIVATE ${PROJECT_SOURCE_DIR}/executor/src)
target_link_libraries(ppc_executor_suite PUBLIC ppc::executor ppc::compiler doctest::doctest)
target_compile_options(ppc_executor_suite PUBLIC -O0)
target_precompile_headers(ppc_executor_suite PRIVATE precompiled.h)
ppc_warnings(ppc_executor_suite)

add_executable(executor_test gloo_main.cc launch_test.cc transport_test.cc)
target_link_libraries(executor_test PRIVATE ppc_executor_suite)
target_precompile_headers(executor_test REUSE_FROM ppc_executor_suite)
set_source_files_properties(gloo_main.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
# The same flags as the suite's, or the precompiled header would not fit.
target_compile_options(executor_test PRIVATE -fPIC)
ppc_warnings(executor_test)

foreach(part training defaults data sizes gradients random collectives sharding refusal failure launch transport)
  add_test(NAME executor_${part} COMMAND executor_test --source-file=*/${part}_test.cc)
  set_tests_properties(executor_${part} PROPERTIES TIMEOUT 600)
endforeach()
add_test(NAME executor_shared_memory
         COMMAND executor_test "--test-case=*named schedule*,*is killed*,*slots start*,*no elements cross*")
set_tests_properties(executor_shared_memory PROPERTIES
  ENVIRONMENT PPC_TEST_SHARED_MEMORY=1 TIMEOUT 600)

find_package(doctest REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)

add_executable(split_backward_test split_backward_test.cc)
target_include_directories(split_backward_test PRIVATE ${PROJECT_SOURCE_DIR}/executor/src)
target_link_libraries(split_backward_test PRIVATE ppc::executor doctest::doctest)
target_compile_options(split_backward_test PRIVATE -O0)
ppc_warnings(split_backward_test)
add_test(NAME split_backward COMMAND split_backward_test)

add_test(NAME split_backward_python
         COMMAND Python3::Interpreter -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(split_backward_python PROPERTIES
  ENVIRONMENT PPC_SPLIT_BRIDGE=$<TARGET_FILE:ppc_split_bridge>)
set_tests_properties(split_backward split_backward_python PROPERTIES TIMEOUT 300)
set_tests_properties(split_backward PROPERTIES LABELS autograd)

find_package(Python3 REQUIRED COMPONENTS Interpreter)
add_test(NAME executor_commands
         COMMAND Python3::Interpreter -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(executor_commands PROPERTIES
  ENVIRONMENT PPC_BIN=$<TARGET_FILE_DIR:ppc-run> TIMEOUT 600)

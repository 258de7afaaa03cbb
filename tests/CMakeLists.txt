# The tests of the compiler, the verifier and the `ppc` command. They need no LibTorch.

add_subdirectory(fuzz)

# Each test file is one doctest suite, and one ctest test.
set(suites expressions prover declarations open collectives layers plans migration deadlock memory shards mutation schedules search traffic tune)
add_executable(ppc_unit_tests
  compiler/schedules_test.cc
  compiler/search_test.cc
  compiler/traffic_test.cc
  compiler/tune_test.cc
  schemas/expression_test.cc
  schemas/migration_test.cc
  support/main.cc
  support/support.cc
  verifier/core/deadlock_test.cc
  verifier/core/explorer.cc
  verifier/plan/declaration_rules_test.cc
  verifier/plan/layer_calls.cc
  verifier/plan/layer_collective_rules_test.cc
  verifier/plan/memory_test.cc
  verifier/plan/mutation_test.cc
  verifier/plan/open_symbols_test.cc
  verifier/plan/plan_rules_test.cc
  verifier/plan/shard_rules_test.cc
  verifier/plan/trainer_collective_rules_test.cc
  verifier/solver/prover_test.cc
)
target_include_directories(ppc_unit_tests PRIVATE . ${PROJECT_SOURCE_DIR}/schemas/src ${PROJECT_SOURCE_DIR}/compiler/src
                                                  ${PROJECT_SOURCE_DIR}/verifier/src)
target_compile_definitions(ppc_unit_tests PRIVATE PPC_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
target_link_libraries(ppc_unit_tests PRIVATE ppc::driver doctest::doctest)
# The time goes into the libraries and the explorer, so the rest is built for a quick compile.
target_compile_options(ppc_unit_tests PRIVATE -O0)
set_source_files_properties(verifier/core/explorer.cc PROPERTIES COMPILE_OPTIONS -O2)
ppc_warnings(ppc_unit_tests)

foreach(suite IN LISTS suites)
  add_test(NAME unit.${suite} COMMAND ppc_unit_tests --test-suite=${suite})
  set_tests_properties(unit.${suite} PROPERTIES TIMEOUT 600 FAIL_REGULAR_EXPRESSION "test cases: +0 ")
endforeach()

# Each file of tests/tools/cli is a pytest test of its own, so that ctest can run them side by side.
find_package(Python3 COMPONENTS Interpreter)
if(Python3_FOUND)
  execute_process(COMMAND ${Python3_EXECUTABLE} -c "import pytest" RESULT_VARIABLE no_pytest ERROR_QUIET)
endif()
if(Python3_FOUND AND NOT no_pytest)
  file(GLOB cli_tests CONFIGURE_DEPENDS tools/cli/test_*.py test_dependencies.py)
  foreach(file IN LISTS cli_tests)
    cmake_path(GET file STEM name)
    string(REPLACE "test_" "cli." name ${name})
    add_test(NAME ${name} COMMAND ${Python3_EXECUTABLE} -m pytest -q -p no:cacheprovider ${file})
    set_tests_properties(${name} PROPERTIES TIMEOUT 900 ENVIRONMENT PPC_BIN=$<TARGET_FILE_DIR:ppc>)
  endforeach()
else()
  message(WARNING "pytest was not found, so the tests of the ppc command are left out")
endif()

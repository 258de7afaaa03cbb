# The tests of the compiler, the verifier and the `ppc` command. They need no LibTorch.

add_subdirectory(fuzz)
add_subdirectory(unit)

# Each file of tests/cli is a pytest test of its own, so that ctest can run them side by side.
find_package(Python3 COMPONENTS Interpreter)
if(Python3_FOUND)
  execute_process(COMMAND ${Python3_EXECUTABLE} -c "import pytest" RESULT_VARIABLE no_pytest ERROR_QUIET)
endif()
if(Python3_FOUND AND NOT no_pytest)
  file(GLOB cli_tests CONFIGURE_DEPENDS cli/test_*.py)
  foreach(file IN LISTS cli_tests)
    cmake_path(GET file STEM name)
    string(REPLACE "test_" "cli." name ${name})
    add_test(NAME ${name} COMMAND ${Python3_EXECUTABLE} -m pytest -q -p no:cacheprovider ${file})
    set_tests_properties(${name} PROPERTIES TIMEOUT 600 ENVIRONMENT PPC_BIN=$<TARGET_FILE_DIR:ppc>)
  endforeach()
else()
  message(WARNING "pytest was not found, so the tests of the ppc command are left out")
endif()

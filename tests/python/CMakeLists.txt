find_package(Python3 REQUIRED COMPONENTS Interpreter)

# With pytest's log capture on, PyTorch builds a record of each symbolic size.
add_test(NAME python
         COMMAND Python3::Interpreter -m pytest -q -p no:cacheprovider -p no:logging
                 ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(python PROPERTIES TIMEOUT 900 LABELS python
                     ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;OMP_NUM_THREADS=1")

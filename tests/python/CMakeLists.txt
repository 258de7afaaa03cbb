find_package(Python3 REQUIRED COMPONENTS Interpreter)

file(GLOB_RECURSE files CONFIGURE_DEPENDS test_*.py)
foreach(file IN LISTS files)
  string(REGEX REPLACE ".*/test_(.*)\\.py" "python.\\1" name ${file})
  # With pytest's log capture on, PyTorch builds a record of each symbolic size.
  add_test(NAME ${name}
           COMMAND Python3::Interpreter -m pytest -q -p no:cacheprovider -p no:logging ${file})
  set_tests_properties(${name} PROPERTIES TIMEOUT 1200 LABELS python
                       ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;OMP_NUM_THREADS=1")
endforeach()

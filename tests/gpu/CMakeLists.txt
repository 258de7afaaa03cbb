find_package(Python3 REQUIRED COMPONENTS Interpreter)

file(GLOB files CONFIGURE_DEPENDS test_*.py)
foreach(file IN LISTS files)
  string(REGEX REPLACE ".*/test_(.*)\\.py" "gpu.\\1" name ${file})
  add_test(NAME ${name}
           COMMAND Python3::Interpreter -m pytest -q -p no:cacheprovider -p no:logging ${file})
  set_tests_properties(${name} PROPERTIES TIMEOUT 1200 LABELS gpu
    SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in"
    ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;PPC_BIN=$<TARGET_FILE_DIR:ppc>;OMP_NUM_THREADS=1")
endforeach()

# `tools/dev test-gpu` runs this folder. Here are its runner, and a sample of its tests on the CPU.
find_package(Python3 REQUIRED COMPONENTS Interpreter)

set(pytest -m pytest -q -p no:cacheprovider -p no:logging)
add_test(NAME python.gpu_runner COMMAND Python3::Interpreter ${pytest} test_runner.py
         WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
add_test(NAME python.gpu_tests_on_cpu
         COMMAND Python3::Interpreter ${pytest} --ignore=test_runner.py -k "killed and named or MLP"
         WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(python.gpu_runner python.gpu_tests_on_cpu PROPERTIES TIMEOUT 600 LABELS python
  ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;PPC_BIN=$<TARGET_FILE_DIR:ppc>;OMP_NUM_THREADS=1;CUDA_VISIBLE_DEVICES=")

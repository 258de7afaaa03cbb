find_package(Python3 REQUIRED COMPONENTS Interpreter)
set(pytest Python3::Interpreter -m pytest -q -p no:cacheprovider)

add_test(NAME docs.links COMMAND ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/test_links.py)
add_test(NAME docs.examples COMMAND ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/test_examples.py)
set_tests_properties(docs.examples PROPERTIES TIMEOUT 900 LABELS python
                     ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;PPC_BIN=$<TARGET_FILE_DIR:ppc>")

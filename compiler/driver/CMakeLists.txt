ppc_library(driver src/driver.cc)
target_link_libraries(ppc_driver PUBLIC ppc::compiler ppc::verifier)

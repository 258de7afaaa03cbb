add_executable(ppc
  compile_command.cc
  explain_command.cc
  export_command.cc
  hand_over.cc
  load.cc
  main.cc
  simulate_command.cc
  verify_command.cc
)
target_link_libraries(ppc PRIVATE ppc_export ppc_tools_common ppc::compiler ppc::verifier)
ppc_warnings(ppc)
install(TARGETS ppc)

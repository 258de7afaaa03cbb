add_executable(ppc
  compile_command.cc
  dry_run_command.cc
  estimates.cc
  explain_command.cc
  export_command.cc
  hand_over.cc
  heap.cc
  import_command.cc
  load.cc
  main.cc
  record_command.cc
  simulate_command.cc
  tune_command.cc
  verify_command.cc
)
target_link_libraries(ppc PRIVATE ppc_dry_run ppc_export ppc_record ppc_tools_common ppc::driver)
ppc_warnings(ppc)
install(TARGETS ppc)

add_library(ppc_dry_run STATIC
  facts.cc
  hub.cc
  logs.cc
  meetings.cc
  overflow.cc
  pass.cc
  server.cc
  store.cc
  summary.cc
  verdict.cc
)
target_link_libraries(ppc_dry_run PUBLIC ppc_tools_common PRIVATE ppc_sandbox)
ppc_warnings(ppc_dry_run)

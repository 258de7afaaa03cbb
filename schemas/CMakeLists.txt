set(generated_dir ${CMAKE_CURRENT_BINARY_DIR}/generated)
set(protos ${CMAKE_CURRENT_SOURCE_DIR}/proto/ppc/v1/model.proto
           ${CMAKE_CURRENT_SOURCE_DIR}/proto/ppc/v1/plan.proto)
set(generated_headers ${generated_dir}/ppc/v1/model.pb.h ${generated_dir}/ppc/v1/plan.pb.h)
set(generated_sources ${generated_dir}/ppc/v1/model.pb.cc ${generated_dir}/ppc/v1/plan.pb.cc)
file(MAKE_DIRECTORY ${generated_dir})
add_custom_command(
  OUTPUT ${generated_headers} ${generated_sources}
  COMMAND protobuf::protoc --proto_path=${CMAKE_CURRENT_SOURCE_DIR}/proto
          --cpp_out=${generated_dir} ${protos}
  DEPENDS ${protos}
  COMMENT "Generating the Protobuf classes")
add_custom_target(ppc_generated DEPENDS ${generated_headers})
set_source_files_properties(${generated_sources} PROPERTIES COMPILE_OPTIONS -w)

ppc_library(schemas
  ${generated_sources}
  src/base/diagnostic.cc
  src/base/source_map.cc
  src/base/text.cc
  src/expr/expression.cc
  src/expr/expression_parser.cc
  src/expr/interval.cc
  src/io/file_io.cc
  src/io/files.cc
  src/io/migration.cc
  src/io/plan_message.cc
  src/io/rank_log.cc
  src/io/schedule_csv.cc
  src/io/text_format.cc
  src/io/trace.cc
  src/model/action.cc
  src/model/analyze_collectives.cc
  src/model/analyze_memory.cc
  src/model/analyze_model.cc
  src/model/analyze_shards.cc
  src/model/analyze_traffic.cc
  src/model/collective_writer.cc
  src/model/job.cc
  src/model/model_locations.cc
  src/model/network.cc
  src/model/plan.cc
  src/model/resolve_sizes.cc
  src/model/scope.cc
  src/model/shard_dimension.cc
  src/model/sizes.cc
  src/model/stage_memory.cc
  src/model/tensor_type.cc
)
add_dependencies(ppc_schemas ppc_generated)
target_include_directories(ppc_schemas SYSTEM PUBLIC $<BUILD_INTERFACE:${generated_dir}>)
target_link_libraries(ppc_schemas PUBLIC protobuf::libprotobuf fmt::fmt
                                  PRIVATE Iconv::Iconv $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
install(FILES ${generated_headers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/ppc/v1)
install(DIRECTORY proto/ DESTINATION ${CMAKE_INSTALL_DATADIR}/ppc/proto)

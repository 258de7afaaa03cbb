ppc_library(compiler
  src/estimate/architecture.cc
  src/estimate/devices.cc
  src/estimate/passes.cc
  src/estimate/state.cc
  src/estimate/transformer.cc
  src/frontends/child_process.cc
  src/frontends/deepspeed.cc
  src/frontends/deepspeed_keys.cc
  src/frontends/deepspeed_optimizer.cc
  src/frontends/deepspeed_written.cc
  src/frontends/facts.cc
  src/frontends/file_kind.cc
  src/frontends/hjson.cc
  src/frontends/hostfile.cc
  src/frontends/hugging_face.cc
  src/frontends/hugging_face_decoder.cc
  src/frontends/hugging_face_description.cc
  src/frontends/hugging_face_families.cc
  src/frontends/hugging_face_keys.cc
  src/frontends/hugging_face_python.cc
  src/frontends/import.cc
  src/frontends/megatron.cc
  src/frontends/megatron_batch.cc
  src/frontends/megatron_cluster.cc
  src/frontends/megatron_flags.cc
  src/frontends/megatron_harmless_flags.cc
  src/frontends/megatron_job.cc
  src/frontends/megatron_limits.cc
  src/frontends/megatron_log.cc
  src/frontends/megatron_method.cc
  src/frontends/megatron_model.cc
  src/frontends/megatron_pattern.cc
  src/frontends/megatron_stages.cc
  src/frontends/megatron_vocabulary.cc
  src/frontends/script_doubts.cc
  src/frontends/script_flags.cc
  src/frontends/shell_arithmetic.cc
  src/frontends/shell_assignments.cc
  src/frontends/shell_builtins.cc
  src/frontends/shell_conditions.cc
  src/frontends/shell_doubts.cc
  src/frontends/shell_environment.cc
  src/frontends/shell_files.cc
  src/frontends/shell_launchers.cc
  src/frontends/shell_parser.cc
  src/frontends/shell_parser_words.cc
  src/frontends/shell_script.cc
  src/frontends/shell_slurm.cc
  src/frontends/shell_variables.cc
  src/frontends/shell_words.cc
  src/frontends/write_device.cc
  src/frontends/write_layers.cc
  src/frontends/write_sizes.cc
  src/passes/check_partition.cc
  src/passes/choose_order.cc
  src/passes/compare.cc
  src/passes/compile.cc
  src/passes/emit_plan.cc
  src/passes/lower_schedule.cc
  src/schedules/alternating.cc
  src/schedules/breadth_first.cc
  src/schedules/dual_pipe_v.cc
  src/schedules/evaluation.cc
  src/schedules/interleaved.cc
  src/schedules/one_f_one_b.cc
  src/schedules/registry.cc
  src/schedules/v_blocks.cc
  src/schedules/zero_bubble_h.cc
  src/schedules/zero_bubble_v.cc
  src/search/chain.cc
  src/search/exact.cc
  src/search/greedy.cc
  src/search/layouts.cc
  src/search/lower_bound.cc
  src/search/order_search.cc
  src/search/partition.cc
  src/search/search.cc
  src/search/sweep.cc
  src/simulate/issue_order.cc
  src/simulate/issued_time.cc
  src/simulate/memory.cc
  src/simulate/pipeline.cc
  src/simulate/shard_moves.cc
  src/simulate/simulate.cc
  src/simulate/slots.cc
  src/simulate/timing.cc
  src/tune/best_first.cc
  src/tune/bounds.cc
  src/tune/instructions.cc
  src/tune/space.cc
  src/tune/tune.cc
)
target_link_libraries(ppc_compiler PUBLIC ppc::schemas PRIVATE ppc_z3)

# The script goes into the library, so that `ppc import` needs only PyTorch and transformers.
set(describer_path ${PROJECT_SOURCE_DIR}/python/describer/describe_model.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${describer_path})
file(READ ${describer_path} describer)
if(NOT SKBUILD)  # A wheel's launcher names its own Python.
  find_program(PPC_BUILD_PYTHON NAMES ${Python3_EXECUTABLE} python3)
endif()
configure_file(src/frontends/hugging_face_script.cc.in hugging_face_script.cc @ONLY)
target_sources(ppc_compiler PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/hugging_face_script.cc)

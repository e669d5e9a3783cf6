# Each folder uses only abseil and folders above it.
shardplan_add_folder(base absl::flat_hash_map absl::span absl::statusor absl::str_format)
shardplan_add_folder(placement shardplan_base absl::inlined_vector)
shardplan_add_folder(rules shardplan_placement absl::int128)
shardplan_add_folder(cost shardplan_rules)
shardplan_add_folder(reshard shardplan_cost absl::function_ref)
shardplan_add_folder(inference shardplan_reshard absl::node_hash_map)
shardplan_add_folder(program shardplan_cost absl::node_hash_map)
shardplan_add_folder(plan shardplan_inference shardplan_program)
shardplan_add_folder(solver absl::flat_hash_map absl::inlined_vector absl::span absl::statusor)
shardplan_add_folder(search shardplan_plan shardplan_solver)
shardplan_add_folder(job shardplan_search)

# The search's loops must be vectorised, and must round alike on every processor.
set_source_files_properties(solver/matrix.cc solver/relaxation.cc search/tensor_term.cc
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
target_compile_options(shardplan_solver PUBLIC -ffp-contract=off)

# GCC takes InlinedVector's copying of its spare capacity for a read of uninitialised memory.
target_compile_options(shardplan_base PUBLIC
  $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)

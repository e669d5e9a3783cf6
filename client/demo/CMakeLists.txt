add_executable(shardplan-demo llama.cc main.cc tracer.cc)
target_link_libraries(shardplan-demo PRIVATE
  shardplan_cli_connect absl::flags_parse absl::flags_usage)

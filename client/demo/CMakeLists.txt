add_executable(shardplan-demo llama.cc main.cc tracer.cc)
target_link_libraries(shardplan-demo PRIVATE
  shardplan::client shardplan_cli_text absl::flags absl::flags_parse absl::flags_usage)

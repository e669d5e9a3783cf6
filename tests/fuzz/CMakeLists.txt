if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=fuzzer")
  set(with_libfuzzer ON)
  # Only the product's coverage should steer the fuzzer.
  add_compile_options(-fno-sanitize=fuzzer-no-link)
else()
  add_compile_options(-O0)
endif()

add_library(fuzz_rpc STATIC mutator.cc rpc.cc ../server/support/request_walk.cc)
target_link_libraries(fuzz_rpc PUBLIC shardplan_handlers)

# The library fuzz_NAME, and with libFuzzer the program NAME_fuzzer.
function(shardplan_add_fuzz_target name constant library)
  add_library(fuzz_${name} STATIC ${name}.cc)
  target_link_libraries(fuzz_${name} PUBLIC ${library})
  if(with_libfuzzer)
    add_executable(${name}_fuzzer main.cc)
    target_compile_definitions(${name}_fuzzer PRIVATE SHARDPLAN_FUZZ_TARGET=${constant})
    target_link_libraries(${name}_fuzzer PRIVATE fuzz_${name} -fsanitize=fuzzer)
  endif()
endfunction()

shardplan_add_fuzz_target(cli_text kCliText shardplan_cli_text)
shardplan_add_fuzz_target(op_calls kOpCalls fuzz_rpc)
shardplan_add_fuzz_target(plan_graph kPlanGraph fuzz_rpc)
shardplan_add_fuzz_target(plan_job kPlanJob fuzz_rpc)
shardplan_add_fuzz_target(rule_text kRuleText shardplan_inference)
shardplan_add_fuzz_target(tensor_calls kTensorCalls fuzz_rpc)

# Never linked. It has main.cc compiled and linted in every build.
add_library(fuzz_main OBJECT main.cc)
target_compile_definitions(fuzz_main PRIVATE SHARDPLAN_FUZZ_TARGET=kRuleText)
target_link_libraries(fuzz_main PRIVATE shardplan_base)

shardplan_add_test(fuzz_seeds_test
  SOURCES seeds_test.cc
  LIBRARIES fuzz_cli_text fuzz_op_calls fuzz_plan_graph fuzz_plan_job fuzz_rule_text
            fuzz_tensor_calls)

// A fuzz target: what to do with an input, and where to start. None needs
// libFuzzer, so the ordinary build compiles them and replays their seeds.
#ifndef SHARDPLAN_TESTS_FUZZ_TARGET_H_
#define SHARDPLAN_TESTS_FUZZ_TARGET_H_

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

// Something that must hold for every input. Aborting makes libFuzzer save it.
#define REQUIRE(...)                                                           \
  do {                                                                         \
    if (!(__VA_ARGS__)) {                                                      \
      std::cerr << __FILE__ ":" << __LINE__ << ": failed: " #__VA_ARGS__ "\n"; \
      std::abort();                                                            \
    }                                                                          \
  } while (false)

namespace shardplan::fuzz {

using Texts = std::vector<std::string>;

// What one change to an input may draw on.
struct Inspiration {
  uint32_t random_seed;
  absl::string_view other_input;
  const Texts& words;
  std::function<void(std::string&)> mutate_bytes;
};

struct Target {
  // Returns whether the product accepted the input.
  bool (*run)(absl::string_view input);
  // Inputs that the product accepts.
  Texts (*seeds)();
  // The dictionary.
  Texts (*words)();
  // Changes `input` along its structure, or returns false if it has none.
  bool (*mutate)(std::string& input, const Inspiration& inspiration) = nullptr;
};

// Each is in the file of its name.
extern const Target kCliText;
extern const Target kOpCalls;
extern const Target kPlanGraph;
extern const Target kPlanJob;
extern const Target kRuleText;
extern const Target kTensorCalls;

}  // namespace shardplan::fuzz

#endif  // SHARDPLAN_TESTS_FUZZ_TARGET_H_

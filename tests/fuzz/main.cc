// libFuzzer's entry points for the Target that SHARDPLAN_FUZZ_TARGET names.
// With the one argument --prepare, the program instead writes `seeds/` and
// `dictionary` to the current directory.
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "tests/fuzz/target.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace shardplan::fuzz {
namespace {

const Target& kTarget = SHARDPLAN_FUZZ_TARGET;

absl::string_view AsText(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

void Prepare() {
  std::filesystem::remove_all("seeds");
  std::filesystem::create_directory("seeds");
  int count = 0;
  for (const std::string& seed : kTarget.seeds()) {
    REQUIRE(std::ofstream(absl::StrCat("seeds/", count++)) << seed);
  }
  std::ofstream dictionary("dictionary");
  for (const std::string& word : kTarget.words()) {
    // libFuzzer reads few escapes but this one.
    std::string line;
    for (const char byte : word) {
      absl::StrAppend(&line, "\\x", absl::Hex(byte, absl::kZeroPad2));
    }
    REQUIRE(dictionary << '"' << line << "\"\n");
  }
}

void MutateBytes(std::string& bytes) {
  constexpr size_t kMostGrowth = 64;
  const size_t size = bytes.size();
  bytes.resize(2 * size + kMostGrowth);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), size,
                                bytes.size()));
}

// Most changes to a message's bytes only break its framing, so few are raw.
size_t Mutate(std::string input, absl::string_view other, uint32_t seed,
              uint8_t* out, size_t max_size) {
  constexpr uint32_t kRawOneIn = 8;
  static const Texts kWords = kTarget.words();
  if (kTarget.mutate == nullptr || seed % kRawOneIn == 0 ||
      !kTarget.mutate(input, {seed, other, kWords, MutateBytes})) {
    MutateBytes(input);
  }
  return input.copy(reinterpret_cast<char*>(out), max_size);
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  if (*argc == 2 && absl::string_view((*argv)[1]) == "--prepare") {
    Prepare();
    std::exit(EXIT_SUCCESS);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kTarget.run(AsText(data, size));
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size,
                                          size_t max_size, unsigned seed) {
  const absl::string_view input = AsText(data, size);
  return Mutate(std::string(input), input, seed, data, max_size);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* data, size_t size,
                                            const uint8_t* other,
                                            size_t other_size, uint8_t* out,
                                            size_t max_size, unsigned seed) {
  return Mutate(std::string(AsText(data, size)), AsText(other, other_size),
                seed, out, max_size);
}

}  // namespace shardplan::fuzz

// Runs the real CLI against the real server.
#ifndef SHARDPLAN_TESTS_CLIENT_CLI_CLI_FIXTURE_H_
#define SHARDPLAN_TESTS_CLIENT_CLI_CLI_FIXTURE_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_replace.h"
#include "gtest/gtest.h"
#include "tests/support/server_process.h"
#include "tests/support/subprocess.h"

namespace shardplan {

using Words = std::vector<std::string>;

// Keeps expectations free of column widths.
inline std::string Squeeze(std::string text) {
  while (absl::StrReplaceAll({{"  ", " "}}, &text) > 0) {
  }
  return text;
}

inline ProcessResult RunCliAt(const std::string& server, Words words,
                              absl::string_view input = "") {
  words.insert(words.begin(), {SHARDPLAN_CLI_PATH, "--server=" + server});
  return RunProcess(words, input);
}

class CliTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_TRUE(server_.ok()) << server_.status(); }

  const std::string& address() { return (*server_)->address(); }

  ProcessResult Cli(const Words& words, absl::string_view input = "") {
    return RunCliAt(address(), words, input);
  }

 private:
  absl::StatusOr<std::unique_ptr<ServerProcess>> server_ =
      ServerProcess::Start();
};

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_CLIENT_CLI_CLI_FIXTURE_H_

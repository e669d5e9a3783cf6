#include "server/log/log.h"

#include <fcntl.h>
#include <google/protobuf/struct.pb.h>
#include <google/protobuf/util/json_util.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "gmock/gmock.h"

namespace shardplan::server {
namespace {

using Line = google::protobuf::Map<std::string, google::protobuf::Value>;
using ::absl::StatusCode;

class LogTest : public testing::Test {
 protected:
  static constexpr double kSlowSeconds = 2;

  LogTest() : log_(OpenPipe(), kSlowSeconds) {}
  ~LogTest() override {
    close(pipe_[0]);
    close(pipe_[1]);
  }

  void LogCall(StatusCode code, double seconds, absl::string_view text = "") {
    log_.Call("PlanGraph", "ipv4:127.0.0.1:9", 7, {code, text}, seconds);
  }

  // What was written since the last time.
  std::vector<Line> Lines() {
    std::string text(1 << 20, '\0');
    text.resize(std::max<ssize_t>(read(pipe_[0], text.data(), text.size()), 0));
    std::vector<Line> lines;
    for (const absl::string_view line :
         absl::StrSplit(text, '\n', absl::SkipEmpty())) {
      EXPECT_LT(line.size(), PIPE_BUF);
      google::protobuf::Struct parsed;
      EXPECT_TRUE(google::protobuf::util::JsonStringToMessage(std::string(line),
                                                              &parsed)
                      .ok())
          << line;
      lines.push_back(parsed.fields());
    }
    return lines;
  }

  Log& log() { return log_; }

 private:
  // Only the reading end never blocks.
  int OpenPipe() {
    EXPECT_EQ(pipe(pipe_), 0);
    fcntl(pipe_[0], F_SETFL, O_NONBLOCK);
    return pipe_[1];
  }

  int pipe_[2];
  Log log_;
};

TEST_F(LogTest, LogsOnlyInternalAndSlowCalls) {
  const struct {
    absl::string_view why;
    StatusCode code;
    double seconds;
    std::string want;
  } kCases[] = {
      {"quick", StatusCode::kOk, 1.9, ""},
      {"the caller's fault", StatusCode::kInvalidArgument, 0, ""},
      {"overload", StatusCode::kUnavailable, 0, ""},
      {"slow", StatusCode::kOk, kSlowSeconds, "slow_call"},
      {"the server's fault", StatusCode::kInternal, 0, "internal_call"},
      {"both, once", StatusCode::kInternal, kSlowSeconds, "internal_call"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    LogCall(c.code, c.seconds);
    std::string events;
    for (const Line& line : Lines()) events += line.at("event").string_value();
    EXPECT_EQ(events, c.want);
  }
}

TEST_F(LogTest, KeepsAnyTextWithinItsField) {
  const struct {
    std::string why, given, want;
  } kCases[] = {
      {"quotes", R"('a' "},{")", R"('a' "},{")"},
      {"backslashes", R"(\"\)", R"(\\"\\)"},
      {"control characters", "a\n\x1b[2J", R"(a\n\x1b[2J)"},
      {"not UTF-8", "caf\xe9", R"(caf\xe9)"},
      {"long", std::string(1 << 20, 'x'), std::string(512, 'x') + "..."},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    LogCall(StatusCode::kInternal, 0, c.given);
    const std::vector<Line> lines = Lines();
    ASSERT_EQ(lines.size(), 1);
    EXPECT_EQ(lines[0].at("message").string_value(), c.want);
  }
}

TEST_F(LogTest, DropsAFloodWithoutHidingOtherEvents) {
  constexpr int kCalls = 10'000;
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kCalls; ++i) LogCall(StatusCode::kOk, kSlowSeconds);
  const auto windows =
      1 + (std::chrono::steady_clock::now() - start) / std::chrono::seconds(1);
  LogCall(StatusCode::kInternal, 0);

  std::vector<Line> lines = Lines();
  ASSERT_GT(lines.size(), Log::kMaxLinesPerSecond);
  EXPECT_LE(lines.size(), windows * Log::kMaxLinesPerSecond + 1);
  EXPECT_EQ(lines.back().at("event").string_value(), "internal_call");
  double accounted = 0;
  for (Line& line : lines) accounted += 1 + line["dropped"].number_value();
  EXPECT_EQ(accounted, kCalls + 1);
}

TEST_F(LogTest, NeverWaitsForItsReader) {
  constexpr int kLines = 1000;  // Far more than a pipe holds.
  const std::string longest(1000, '\xff');
  for (int i = 0; i < kLines; ++i) log().Lifecycle("x", {{"text", longest}});
  const size_t written = Lines().size();
  log().Lifecycle("stop", {});
  EXPECT_EQ(Lines().at(0).at("dropped").number_value(), kLines - written);
}

}  // namespace
}  // namespace shardplan::server

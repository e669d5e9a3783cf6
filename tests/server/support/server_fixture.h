// A fresh server for each test, which must exit cleanly at the end. It has 2 GB
// of address space, and would crash if it needed more.
#ifndef SHARDPLAN_TESTS_SERVER_SUPPORT_SERVER_FIXTURE_H_
#define SHARDPLAN_TESTS_SERVER_SUPPORT_SERVER_FIXTURE_H_

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "gtest/gtest.h"
#include "tests/server/support/channel.h"
#include "tests/support/server_process.h"

namespace shardplan {

// One scrape of /metrics.
struct Samples {
  // The total of the series called `name` that have each of `labels`, such as
  // code="OK". Fails the test if there is no such series.
  double Sum(absl::string_view name,
             const std::vector<std::string>& labels = {}) const;

  double InFlight() const { return Sum("shardplan_calls_in_flight"); }

  std::map<std::string, double> by_series;  // Keyed by name{labels}.
};

class ServerFixture : public testing::Test {
 protected:
  void SetUp() override { Start({}); }
  void TearDown() override;

  // Replaces the server with one that has `flags`.
  void Start(const std::vector<std::string>& flags);

  ServerProcess& server() const { return *server_; }
  const Channel& channel() const { return *channel_; }

  absl::StatusOr<std::string> Call(const std::string& method,
                                   const std::string& request = "",
                                   const RawCallOptions& options = {}) const {
    return channel_->Call(method, request, options);
  }

  // Expects InferSpmd to fail as ExpectError describes, and `request` to fail
  // alone and in the same way inside a batch.
  void ExpectRefused(const std::string& request, absl::StatusCode code,
                     absl::string_view field, absl::string_view detail) const;

  Samples Scrape() const;
  // Scrapes until `condition` holds. Fails the test if it never does.
  Samples ScrapeUntil(absl::FunctionRef<bool(const Samples&)> condition) const;

 private:
  std::unique_ptr<ServerProcess> server_;
  std::unique_ptr<Channel> channel_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_SERVER_SUPPORT_SERVER_FIXTURE_H_

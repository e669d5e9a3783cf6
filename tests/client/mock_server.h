// A loopback server with scripted answers, for faults that the real one does
// not produce on demand.
#ifndef SHARDPLAN_TESTS_CLIENT_MOCK_SERVER_H_
#define SHARDPLAN_TESTS_CLIENT_MOCK_SERVER_H_

#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "shardplan/v1/catalog.pb.h"
#include "shardplan/v1/inference.pb.h"

namespace shardplan {

class MockServer {
 public:
  using BatchHandler = std::function<absl::Status(
      const v1::BatchInferSpmdRequest&, v1::BatchInferSpmdResponse&)>;

  // Serves BatchInferSpmd with `batch`, and GetServerInfo with `info`.
  explicit MockServer(BatchHandler batch, v1::GetServerInfoResponse info = {});
  ~MockServer();

  const std::string& address() const { return address_; }

 private:
  class Service;
  std::unique_ptr<Service> service_;
  std::string address_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_CLIENT_MOCK_SERVER_H_

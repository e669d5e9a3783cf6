#ifndef SHARDPLAN_SERVER_TRANSPORT_HEALTH_ENDPOINT_H_
#define SHARDPLAN_SERVER_TRANSPORT_HEALTH_ENDPOINT_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/transport/address.h"

namespace grpc {
class CallbackGenericService;
class Server;
}  // namespace grpc

namespace shardplan::server {

// Serves gRPC's health service and nothing else, in plaintext, until it is
// destroyed. Kubernetes' probes cannot use TLS.
class HealthEndpoint {
 public:
  // Reports SERVING for "" and for `service`.
  static absl::StatusOr<std::unique_ptr<HealthEndpoint>> Start(
      const Address& address, const std::string& service);
  ~HealthEndpoint();

  // With the port that was bound.
  const Address& address() const { return address_; }

  void ReportNotServing();

 private:
  HealthEndpoint();

  Address address_;
  std::unique_ptr<grpc::CallbackGenericService> unimplemented_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_TRANSPORT_HEALTH_ENDPOINT_H_

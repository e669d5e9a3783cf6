#ifndef SHARDPLAN_SERVER_TRANSPORT_METRICS_ENDPOINT_H_
#define SHARDPLAN_SERVER_TRANSPORT_METRICS_ENDPOINT_H_

#include <memory>

#include "absl/status/statusor.h"
#include "server/metrics/metrics.h"
#include "server/options/address.h"

struct mg_context;

namespace shardplan::server {

// Serves /metrics over HTTP until it is destroyed. It uses the web server
// beneath prometheus-cpp's Exposer directly, because the Exposer adds series of
// its own that are not named shardplan_*. The port stays bound until the
// process exits.
class MetricsEndpoint {
 public:
  // `metrics` must outlive the endpoint.
  static absl::StatusOr<MetricsEndpoint> Start(const Address& address,
                                               Metrics& metrics);

  // With the port that was bound.
  const Address& address() const { return address_; }

 private:
  MetricsEndpoint(mg_context* context, Address address);

  std::unique_ptr<mg_context, void (*)(mg_context*)> context_;
  Address address_;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_TRANSPORT_METRICS_ENDPOINT_H_

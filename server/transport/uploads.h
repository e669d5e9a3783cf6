#ifndef SHARDPLAN_SERVER_TRANSPORT_UPLOADS_H_
#define SHARDPLAN_SERVER_TRANSPORT_UPLOADS_H_

namespace shardplan::server {

// Whether a call may have begun whose request has not yet arrived in full. No
// handler knows of such a call, so this reads gRPC's channelz counters, of
// every server in the process that keeps them. It takes time for each
// connection.
bool AnyRequestIsArriving();

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_TRANSPORT_UPLOADS_H_

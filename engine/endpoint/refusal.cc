#include "engine/endpoint/refusal.h"

#include "formats/text.h"

namespace cleave::endpoint {

Refusal current_refusal() {
  try {
    throw;
  } catch (const Refusal& refusal) {
    return refusal;
  } catch (const data::BadLine& error) {
    return {Status::kBadRequest, error.what()};
  } catch (const std::bad_alloc&) {
    return {Status::kUnavailable, "the server is out of memory"};
  } catch (const std::exception& error) {
    return {Status::kFailed, error.what()};
  }
}

}  // namespace cleave::endpoint

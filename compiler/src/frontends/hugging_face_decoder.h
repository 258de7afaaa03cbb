// Reads a decoder's config by its family's row in the table.
#pragma once

#include <string>
#include <variant>

#include "frontends/facts.h"
#include "frontends/hugging_face_keys.h"

namespace ppc::importer {

// Returns the model, or else why the table does not hold for it, as a clause for a message.
std::variant<Architecture, std::string> ReadDecoder(const Value& config,
                                                    const std::string& model_type,
                                                    Importer& importer);

}  // namespace ppc::importer

# Writes OUTPUT, which defines embedded_header() over FILES, a list of paths under ROOT.
set(text "#include \"cuda/program.h\"\n\n")
string(APPEND text "std::optional<std::string> heedful::cuda::embedded_header(std::string_view path) {\n")
foreach(path IN LISTS FILES)
  file(READ ${ROOT}/${path} content)
  string(APPEND text "  if (path == \"${path}\") return R\"heedful(${content})heedful\";\n")
endforeach()
file(WRITE ${OUTPUT} "${text}  return std::nullopt;\n}\n")

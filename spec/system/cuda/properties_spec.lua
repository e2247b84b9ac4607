require("spec.support.properties")(os.getenv("MOTH_DEVICE") or "cuda", 200)

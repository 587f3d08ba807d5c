FROM python:3.12.11-slim-bookworm

COPY pyproject.toml constraints.txt README.md /src/
COPY retinue /src/retinue
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[azure,bedrock,documents,google,otel]" \
    && useradd --create-home retinue \
    && install -d -o retinue /home/retinue/.cache

USER retinue
WORKDIR /team
ENTRYPOINT ["retinue"]
CMD ["worker", "/team"]
